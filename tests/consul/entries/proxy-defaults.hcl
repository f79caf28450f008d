Kind = "proxy-defaults"
Name = "global"

Config {
  protocol         = "http"
  envoy_stats_tags = ["team=web"]
}

AccessLogs {
  Enabled    = true
  JSONFormat = <<-EOF
    {"path": "%REQ(:PATH)%"}
    EOF
}
