"""A stand-in for a simulator, which docs/minimize.md minimises: a steel tank under pressure.

python examples/tank.py RADIUS_M HEIGHT_M WALL_MM STEEL
"""

import math
import sys

YIELD_MPA = {"S235": 235, "S355": 355}
DENSITY, OVERPRESSURE_KPA, SAFETY_FACTOR = 7850, 400, 1.5

radius, height, wall = map(float, sys.argv[1:4])
area = 2 * math.pi * radius * (height + radius)
hoop_stress = (9.81 * height + OVERPRESSURE_KPA) * radius / wall
print(f"MASS = {DENSITY * area * wall / 1000:.3f} kg")
print(f"VOLUME = {math.pi * radius**2 * height:.5f} m3")
print(f"UTILISATION = {SAFETY_FACTOR * hoop_stress / YIELD_MPA[sys.argv[4]]:.5f}")
