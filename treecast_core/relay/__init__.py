"""The data path. A chunk goes from `wire` through `receiving`, `content` and `sending` to `wire`; `node` joins them."""
