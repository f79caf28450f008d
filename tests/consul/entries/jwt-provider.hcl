kind   = "jwt-provider"
name   = "login"
issuer = "login.example"

json_web_key_set {
  remote {
    uri            = "https://login.example/keys"
    cache_duration = "30m"
    retry_policy {
      retry_policy_back_off {
        base_interval = "1s"
      }
    }
  }
}

locations {
  header {
    name         = "Authorization"
    value_prefix = "Bearer "
  }
}
