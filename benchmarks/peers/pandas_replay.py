"""The script that `replay` replaces: python pandas_replay.py LOG.csv OUT.csv"""

import sys

import numpy as np
import pandas as pd
from sklearn.decomposition import IncrementalPCA

table = pd.read_csv(sys.argv[1], engine="pyarrow").pivot(index="time", columns="detector")
rows = ((table - table.mean()) / table.std().replace(0, 1)).fillna(0).to_numpy()
pca = IncrementalPCA(10)
scores = []
for batch in np.array_split(rows, -(-len(rows) // 288)):
    scores.append(pca.partial_fit(batch).transform(batch))
pd.DataFrame(np.vstack(scores), table.index).to_csv(sys.argv[2])
