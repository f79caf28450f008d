Kind = "service-intentions"
Name = "web"

Sources = [
  { Name = "*", Action = "deny" },
  { Name = "shop", Peer = "eu", Action = "allow" },
  {
    Name = "edge"
    Permissions {
      Action = "allow"
      HTTP { Methods = ["get", "head"] }
      JWT {
        Providers { Name = "login" }
      }
    }
  },
]
