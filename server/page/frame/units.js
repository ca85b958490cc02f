// Numbers as people read them.

export const count = (number) => number.toLocaleString("en");

export function duration(milliseconds) {
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  return `${(milliseconds / 1000).toFixed(1)} s`;
}

export function bytes(number) {
  const megabytes = number / 2 ** 20;
  if (megabytes >= 1024) return `${(megabytes / 1024).toFixed(1)} GB`;
  return `${megabytes.toFixed(number > 0 && megabytes < 10 ? 1 : 0)} MB`;
}
