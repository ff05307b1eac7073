"""A session's state is a value that goes in with a request, and comes out with its reply.

So the runner keeps nothing, any worker can take any call, and a failed call changes nothing.

session   one request's state, and the bytes in which it travels
keeper    opens a request's state, and runs the request with it
declared  state that is an input and an output
found     state that lies in the model or the handler
slots     the places where that lies
frozen    any such value as plain data
"""
