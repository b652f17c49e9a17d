"""The arithmetic of quantizing without training. Arrays go in and come out; nothing knows Gluon."""
