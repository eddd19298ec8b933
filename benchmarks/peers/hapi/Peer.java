import ca.uhn.hl7v2.DefaultHapiContext;
import ca.uhn.hl7v2.HL7Exception;
import ca.uhn.hl7v2.model.Message;
import ca.uhn.hl7v2.protocol.ReceivingApplication;
import ca.uhn.hl7v2.util.StandardSocketFactory;
import ca.uhn.hl7v2.util.idgenerator.InMemoryIDGenerator;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.SocketAddress;
import java.util.Map;

/** Parses and ACKs, and stores nothing. Validation is off, which is HAPI at its fastest. */
public class Peer implements ReceivingApplication<Message> {
  public Message processMessage(Message message, Map<String, Object> metadata) throws HL7Exception {
    try {
      return message.generateACK();
    } catch (IOException error) {
      throw new HL7Exception(error);
    }
  }

  public boolean canProcess(Message message) {
    return true;
  }

  public static void main(String[] arguments) throws Exception {
    int port = Integer.parseInt(arguments[0]);
    var context = new DefaultHapiContext();
    context.getParserConfiguration().setValidating(false);
    context.getParserConfiguration().setIdGenerator(new InMemoryIDGenerator());
    // HAPI would otherwise listen on every interface.
    context.setSocketFactory(new StandardSocketFactory() {
      public ServerSocket createServerSocket() throws IOException {
        return new ServerSocket() {
          public void bind(SocketAddress address, int backlog) throws IOException {
            super.bind(new InetSocketAddress(InetAddress.getLoopbackAddress(), port), backlog);
          }
        };
      }
    });
    var server = context.newServer(port, false);
    server.registerApplication(new Peer());
    server.startAndWait();
    Thread.currentThread().join();
  }
}
