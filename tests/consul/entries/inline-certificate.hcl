Kind = "inline-certificate"
Name = "shop"

Certificate = <<EOF
stands for
a certificate
EOF

PrivateKey = <<EOF
stands for a private key
EOF
