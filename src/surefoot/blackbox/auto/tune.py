from types import SimpleNamespace
T = SimpleNamespace(inflate=1.0, first=0.4, accurate=0.3, reach=10, limit=100, tiny=1e-9, share=0.15, lead=0.5, sigma=0.4,
 model_dim=20, gate=0.8, warp=0.15, window=2.0, grow=2, scan=1, hand=1, newtons=1, shrink=0.7, flat=1e-11, stall=100, behind=3e-3, pop0=1.0, refit=1, from_best=0, relimit=100, small=0, tries=6, scan_rounds=400, eps=1e-3, quit=0.01, hsig=1.0, again=0, lop=4, sb=0, miss=0.01, rough=0.6, rare=0.15)
