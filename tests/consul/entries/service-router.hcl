Kind = "service-router"
Name = "web"

Routes = [
  {
    Match {
      HTTP {
        PathRegex = "/items/\\d+"
        Methods   = ["get"]
        Header    = [{ Name = "x-debug", Present = true }]
      }
    }
    Destination {
      RequestTimeout = "1500ms"
      RequestHeaders {
        Set { "x_route" = "items" }
      }
    }
  },
]
