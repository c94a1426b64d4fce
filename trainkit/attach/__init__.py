"""Training loops that trainkit does not own: `watch`, and the callbacks for Lightning and Transformers."""
