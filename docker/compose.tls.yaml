# Opens the gateway to the network, with TLS, client certificates and a list of senders, and drops HAPI.
# ISOPTER_TLS_DIR holds cert.pem, key.pem and clients.pem, readable by user 10001.
services:
  gateway:
    env_file: ${ISOPTER_ENV_FILE:?name a file of the site's settings}
    environment:
      ISOPTER_ALLOW_INSECURE: "false"
      ISOPTER_TLS_CERT: /tls/cert.pem
      ISOPTER_TLS_KEY: /tls/key.pem
      ISOPTER_TLS_CLIENT_CA: /tls/clients.pem
    volumes:
      - ${ISOPTER_TLS_DIR:?name the folder of certificates}:/tls:ro
    ports: !override
      - 2575:2575
      - 8080:8080

  hapi:
    profiles: [trial]
