Kind = "tcp-route"
Name = "db"

Parents {
  Name        = "front"
  SectionName = "postgres"
}
Services { Name = "db" }
