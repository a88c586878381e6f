"""The palmprint study: models x databases x protocols, as parallel work that can be resumed."""
