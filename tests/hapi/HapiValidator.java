import ca.uhn.fhir.context.FhirContext;
import ca.uhn.fhir.context.support.DefaultProfileValidationSupport;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import org.hl7.fhir.common.hapi.validation.support.CommonCodeSystemsTerminologyService;
import org.hl7.fhir.common.hapi.validation.support.InMemoryTerminologyServerValidationSupport;
import org.hl7.fhir.common.hapi.validation.support.PrePopulatedValidationSupport;
import org.hl7.fhir.common.hapi.validation.support.SnapshotGeneratingValidationSupport;
import org.hl7.fhir.common.hapi.validation.support.ValidationSupportChain;
import org.hl7.fhir.common.hapi.validation.validator.FhirInstanceValidator;
import org.hl7.fhir.utilities.http.ManagedWebAccess;

/** HAPI's validator, offline. It reads one resource a line and writes one OperationOutcome a line. */
public class HapiValidator {
  /** Arguments: the files of the profiles, code systems and value sets. */
  public static void main(String[] arguments) throws Exception {
    // It would otherwise look for packages on the internet.
    ManagedWebAccess.setAccessPolicy(ManagedWebAccess.WebAccessPolicy.PROHIBITED);
    var context = FhirContext.forR4();
    var parser = context.newJsonParser();
    var ours = new PrePopulatedValidationSupport(context);
    for (var file : arguments) {
      ours.addResource(parser.parseResource(Files.readString(Path.of(file))));
    }
    var module =
        new FhirInstanceValidator(
            new ValidationSupportChain(
                ours,
                new DefaultProfileValidationSupport(context),
                new CommonCodeSystemsTerminologyService(context),
                new InMemoryTerminologyServerValidationSupport(context),
                new SnapshotGeneratingValidationSupport(context)));
    module.setAnyExtensionsAllowed(false);
    module.setErrorForUnknownProfiles(true);
    var validator = context.newValidator().registerValidatorModule(module);

    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      var outcome = validator.validateWithResult(line).toOperationOutcome();
      System.out.write((parser.encodeResourceToString(outcome) + "\n").getBytes(StandardCharsets.UTF_8));
      System.out.flush();
    }
  }
}
