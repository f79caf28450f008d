Kind    = "http-route"
Name    = "shop"
Parents = [{ Name = "front" }]

Rules {
  Matches { Method = "get" }
  Filters {
    TimeoutFilter { RequestTimeout = "10s" }
    RetryFilter { NumRetries = 2 }
  }
  Services { Name = "web" }
}
