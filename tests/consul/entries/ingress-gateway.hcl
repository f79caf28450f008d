Kind = "ingress-gateway"
Name = "edge"

Defaults { MaxConnections = 100 }

Listeners {
  Port = 5432
  Services { Name = "db" }
}
Listeners {
  Port     = "8080"
  Protocol = "HTTP"
  Services = [{ Name = "web", Hosts = ["shop.example"] }]
}
