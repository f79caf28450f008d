Kind        = "file-system-certificate"
Name        = "clients"
Certificate = "/etc/ssl/clients.pem"
PrivateKey  = "/etc/ssl/clients.key"
