Kind           = "service-resolver"
Name           = "web"
ConnectTimeout = "90s"

Subsets "v1" {
  Filter = "Service.Meta.version == \"1\""
}
Subsets "v2" {}

Failover = {
  "*" = {
    Targets = [{ Peer = "eu" }]
  }
}

LoadBalancer {
  Policy = "maglev"
  HashPolicies {
    Field      = "cookie"
    FieldValue = "session"
    CookieConfig { TTL = "1h" }
  }
}
