Kind = "api-gateway"
Name = "front"

Listeners {
  Name     = "https"
  Port     = 8443
  Protocol = "HTTP"
  TLS {
    Certificates { Name = "shop" }
  }
}

FrontendTLS {
  Default {
    CACertificateRefs { Name = "clients" }
  }
}
