Kind = "terminating-gateway"
Name = "out"

Services = [{ Name = "billing", CAFile = "/etc/ssl/ca.pem", SNI = "billing.example" }]

CredentialInjection {
  UDSPath = "/run/credentials.sock"
}
