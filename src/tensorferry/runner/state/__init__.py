"""What a handler keeps between calls of its hooks: on itself, in its model, or in globals.

uses      the variables and attributes that a function's code names
reach     the places that a hook can get to through those
parts     how each kind of object is saved
snapshot  saves a handler's places, finds what has changed in them, and puts them back
sharing   the places through which one hook can hand data to another
"""
