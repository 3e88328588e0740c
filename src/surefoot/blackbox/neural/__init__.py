"""EGL and IGL, which learn the gradient with a network (Sarafian et al., ICML 2020)."""
