"""From a builder's declarations to a validated plan, with all resolved that can be."""
