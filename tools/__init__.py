"""Tools that build the manual. They are not part of any distribution."""
