"""Who a caller is: tokens, certificates and the files that hold them."""
