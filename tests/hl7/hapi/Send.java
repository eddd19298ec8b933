import ca.uhn.hl7v2.DefaultHapiContext;
import ca.uhn.hl7v2.util.Terser;
import java.nio.file.Files;
import java.nio.file.Path;

/** Send PORT FILE...: prints each ACK's code, its control id, and the segment that its ERR names. */
public class Send {
  public static void main(String[] arguments) throws Exception {
    // HAPI's threads would keep the process alive after a failure.
    Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
      error.printStackTrace();
      System.exit(1);
    });
    var context = new DefaultHapiContext();
    var connection = context.newClient("127.0.0.1", Integer.parseInt(arguments[0]), false);
    for (int i = 1; i < arguments.length; i++) {
      var message = context.getPipeParser().parse(Files.readString(Path.of(arguments[i])));
      var ack = connection.getInitiator().sendAndReceive(message);
      var fields = new Terser(ack);
      var place = fields.get(ack.getVersion().equals("2.3") ? "/ERR-1-1" : "/ERR-2-1");
      System.out.println(fields.get("/MSA-1") + " " + fields.get("/MSA-2") + " " + place);
    }
    System.exit(0);
  }
}
