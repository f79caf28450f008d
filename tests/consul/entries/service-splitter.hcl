Kind = "service-splitter"
Name = "web"

Splits {
  Weight        = 33.333
  ServiceSubset = "v1"
}
Splits {
  Weight        = 66.667
  ServiceSubset = "v2"
}
