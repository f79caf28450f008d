Kind     = "service-defaults"
Name     = "web"
Protocol = "HTTP"

Meta {
  owner_team = "shop"
  revision   = 7
}

UpstreamConfig = {
  Defaults = {
    Protocol = "GRPC"
    Limits   = { MaxConnections = 512 }
  }
  Overrides = [
    {
      Name = "db"
      PassiveHealthCheck {
        Interval         = "10s"
        BaseEjectionTime = "1m"
      }
    },
  ]
}

EnvoyExtensions {
  Name = "builtin/property-override"
  Arguments {
    proxy_type = "connect-proxy"
    Patches    = [{ Op = "remove", Path = "/outlier_detection" }]
  }
}
