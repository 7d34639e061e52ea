export interface Scale {
  isLog: boolean;
  toHeight: (value: number) => number;
  toValue: (height: number) => number;
}

const same = (value: number) => value;
const LINEAR: Scale = { isLog: false, toHeight: same, toValue: same };
const LOG: Scale = { isLog: true, toHeight: Math.log10, toValue: (height) => 10 ** height };
// Linear up to 1, so that it takes zeros and both signs.
const SIGNED_LOG: Scale = {
  isLog: true,
  toHeight: (value) => (Math.abs(value) <= 1 ? value : Math.sign(value) * (1 + Math.log10(Math.abs(value)))),
  toValue: (height) => (Math.abs(height) <= 1 ? height : Math.sign(height) * 10 ** (Math.abs(height) - 1)),
};

/** Logarithmic once a linear scale would flatten most of the values. */
export function scaleFor(values: number[]): Scale {
  const finite = Float64Array.from(values.filter(Number.isFinite)).sort();
  const [least = 0, most = 0] = [finite[0], finite.at(-1)];
  if (least > 0 && (most > 100 * least || most > 1e12)) return LOG;
  const typical = finite.map(Math.abs).sort()[finite.length >> 1] ?? 0;
  return Math.max(-least, most) > Math.min(100 * Math.max(typical, 1), 1e12) ? SIGNED_LOG : LINEAR;
}
