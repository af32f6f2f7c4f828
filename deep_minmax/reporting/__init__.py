"""What people see: the terminal table, TensorBoard and the HTML report."""
