// Parses and ACKs, and stores nothing.
import net from "node:net";
import { Hl7Connection } from "@medplum/hl7";

// Hl7Server does just this, but on every interface.
net
  .createServer((socket) => {
    const connection = new Hl7Connection(socket);
    connection.addEventListener("message", ({ message }) => connection.send(message.buildAck()));
  })
  .listen(Number(process.argv[2]), "127.0.0.1");
