kind       = "control-plane-request-limit"
name       = "global"
mode       = "permissive"
read_rate  = 100
write_rate = 1e2

kv = {
  read_rate = 0.5
}
