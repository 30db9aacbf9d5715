"""Problems as users have them, other than as two shapes."""
