//! Inclusive integer bounds. An end past 64 bits becomes infinite.

const INFINITY: i128 = 1 << 100;
const MIN: i128 = i64::MIN as i128;
const MAX: i128 = i64::MAX as i128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval {
    low: i128,
    high: i128,
}

/// Python's `//`. The divisor is not zero.
pub fn floor_div(x: i128, n: i128) -> i128 {
    x / n - i128::from(x % n != 0 && (x < 0) != (n < 0))
}

impl Interval {
    const ALL: Self = Self {
        low: -INFINITY,
        high: INFINITY,
    };

    fn widened(low: i128, high: i128) -> Self {
        Self {
            low: if low < MIN { -INFINITY } else { low.min(MAX) },
            high: if high > MAX { INFINITY } else { high.max(MIN) },
        }
    }

    pub fn new(low: Option<i64>, high: Option<i64>) -> Self {
        Self {
            low: low.map_or(-INFINITY, i128::from),
            high: high.map_or(INFINITY, i128::from),
        }
    }

    pub fn point(value: i64) -> Self {
        Self::new(Some(value), Some(value))
    }

    /// Of a variable in `range(self)`. Any bounds hold for an empty range.
    pub fn range(self) -> Self {
        Self::widened(0, (self.high - 1).max(0))
    }

    pub fn low(self) -> Option<i64> {
        self.low.try_into().ok()
    }

    pub fn high(self) -> Option<i64> {
        self.high.try_into().ok()
    }

    pub fn is_nonnegative(self) -> bool {
        self.low >= 0
    }

    pub fn is_negative(self) -> bool {
        self.high < 0
    }

    pub fn add(self, other: Self) -> Self {
        Self::widened(self.low + other.low, self.high + other.high)
    }

    pub fn mul(self, other: Self) -> Self {
        let (a, b) = (
            self.low.saturating_mul(other.low),
            self.low.saturating_mul(other.high),
        );
        let (c, d) = (
            self.high.saturating_mul(other.low),
            self.high.saturating_mul(other.high),
        );
        Self::widened(a.min(b).min(c).min(d), a.max(b).max(c).max(d))
    }

    fn neg(self) -> Self {
        Self::widened(-self.high, -self.low)
    }

    /// A divisor is never zero, so one that is not negative is at least 1.
    pub fn floordiv(self, n: Self) -> Self {
        if n.low < 0 {
            return if n.high <= 0 {
                self.neg().floordiv(n.neg())
            } else {
                Self::ALL
            };
        }
        let (least, most) = (n.low.max(1), n.high.max(1));
        let divide = |x: i128, n| {
            if x.abs() == INFINITY {
                x
            } else {
                floor_div(x, n)
            }
        };
        Self::widened(
            divide(self.low, if self.low < 0 { least } else { most }),
            divide(self.high, if self.high < 0 { most } else { least }),
        )
    }

    pub fn modulo(self, n: Self) -> Self {
        let either_sign = Self::widened((n.low + 1).min(0), (n.high - 1).max(0));
        if self.low >= 0 {
            Self::widened(either_sign.low, either_sign.high.min(self.high))
        } else {
            either_sign
        }
    }

    pub fn minimum(self, other: Self) -> Self {
        Self::widened(self.low.min(other.low), self.high.min(other.high))
    }

    pub fn maximum(self, other: Self) -> Self {
        Self::widened(self.low.max(other.low), self.high.max(other.high))
    }
}
