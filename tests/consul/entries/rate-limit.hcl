Kind = "rate-limit"
Name = "global"

Config {
  ReadRate         = 100
  Priority         = true
  ExcludeEndpoints = ["Status.Leader"]
}
