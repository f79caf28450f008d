Kind = "inference-gateway"
Name = "models"

Failover {
  RetryOn       = ["5xx"]
  PerTryTimeout = "30s"
}

PII {
  Scope = "Both"
  Detectors {
    Name   = "email"
    Action = "MASK"
  }
}
