"""A Flower app that learns the digits of scikit-learn."""
