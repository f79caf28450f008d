Kind               = "sameness-group"
Name               = "shops"
DefaultForFailover = true
Members            = [{ Partition = "default" }, { Peer = "eu" }]
