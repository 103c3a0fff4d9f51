"""Deep MMMF: maximum-margin matrix factorization with user, item and threshold towers."""
