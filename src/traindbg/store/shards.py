"""The SQL view that merges the rows of a weight's shards into those of the whole."""

from __future__ import annotations

from traindbg.store.fingerprints import SHARD

# Ranks with the same shard, or with a whole replica, count once: the lowest speaks for them.
WHOLE_WEIGHTS_VIEW = f"""
CREATE VIEW whole_weights AS
WITH shards AS (
    SELECT DISTINCT rank, attempt, model, name AS weight, text AS start FROM facts WHERE key = '{SHARD}'
), pieces AS (
    SELECT stats.*, count - nan - pos_inf - neg_inf AS finite
    FROM stats LEFT JOIN shards
        ON (stats.rank, stats.attempt, stats.model) = (shards.rank, shards.attempt, shards.model)
        AND regexp_replace(name, ':grad$', '') = weight
    WHERE role IN ('weight', 'weight_grad') AND count > 0
    QUALIFY row_number() OVER (PARTITION BY stats.attempt, step, stats.model, name, call, start ORDER BY stats.rank) = 1
)
SELECT step, model, name, call, any_value(dtype) AS dtype, any_value(shape) AS shape,
    sum(count)::BIGINT AS count, sum(nan)::BIGINT AS nan, sum(pos_inf)::BIGINT AS pos_inf,
    sum(neg_inf)::BIGINT AS neg_inf, sum(zeros)::BIGINT AS zeros, min(min) AS min, max(max) AS max,
    sum(mean * finite) / sum(finite) AS mean, sum(abs_mean * finite) / sum(finite) AS abs_mean,
    sqrt(sum(rms * rms * finite) / sum(finite)) AS rms, module, role, attempt
FROM pieces GROUP BY step, model, name, call, module, role, attempt
"""
