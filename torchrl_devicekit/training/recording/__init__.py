"""How ``Update`` records a call, replays it, and notices that a record no longer holds."""
