use std::ops::Range;

/// The elements in a cache line.
pub const LINE: usize = 16;

/// Where a matrix starts, and its strides in elements.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub data: *mut f32,
    pub row: isize,
    pub column: isize,
}

impl Matrix {
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *mut f32 {
        let offset = row as isize * self.row + column as isize * self.column;
        self.data.wrapping_offset(offset)
    }

    /// What lies below and to the right of an element.
    #[inline(always)]
    pub fn from(&self, row: usize, column: usize) -> Self {
        let data = self.at(row, column);
        Self { data, ..*self }
    }
}

/// `result = bias + left @ right`, where `left` has `depth` columns.
#[derive(Clone, Copy)]
pub struct Product {
    pub result: Matrix,
    pub left: Matrix,
    pub right: Matrix,
    pub bias: Option<Matrix>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Where it lies in the launch's whole product.
    pub batch: usize,
    pub first_row: usize,
    pub first_column: usize,
    pub first_term: usize,
}

impl Product {
    pub fn whole(
        [result, left, right]: [Matrix; 3],
        bias: Option<Matrix>,
        [rows, columns, depth]: [usize; 3],
    ) -> Self {
        Self {
            result,
            left,
            right,
            bias,
            rows,
            columns,
            depth,
            batch: 0,
            first_row: 0,
            first_column: 0,
            first_term: 0,
        }
    }

    /// The product that gives a rectangle of this one's result.
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self {
            result: self.result.from(rows.start, columns.start),
            left: self.left.from(rows.start, 0),
            right: self.right.from(0, columns.start),
            bias: self.bias.map(|bias| bias.from(rows.start, columns.start)),
            rows: rows.len(),
            columns: columns.len(),
            first_row: self.first_row + rows.start,
            first_column: self.first_column + columns.start,
            ..*self
        }
    }

    /// The right operand as its formula walks it: where it starts, its lines, and their length.
    pub fn right_as_lines(&self) -> ([usize; 3], usize, usize) {
        let (term, column) = (self.first_term, self.first_column);
        match self.right.row {
            1 => ([self.batch, column, term], self.columns, self.depth),
            _ => ([self.batch, term, column], self.depth, self.columns),
        }
    }

    /// Some terms of its sums. Later terms are added to the result of the earlier ones.
    pub fn terms(&self, depths: Range<usize>) -> Self {
        let is_first = depths.start == 0;
        Self {
            left: self.left.from(0, depths.start),
            right: self.right.from(depths.start, 0),
            bias: if is_first {
                self.bias
            } else {
                Some(self.result)
            },
            depth: depths.len(),
            first_term: self.first_term + depths.start,
            ..*self
        }
    }
}
