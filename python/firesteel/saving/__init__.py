"""`firesteel.save` and `firesteel.load`. What `loader` imports needs no compiler and no Dynamo."""
