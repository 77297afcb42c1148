"""What each command returns: data and the decisions drawn from it. `whyrl.reporting` renders them."""
