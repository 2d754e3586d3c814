//! What an output of `(Q K^T) V`, with V = K, resembles. Each likeness points to its own kind of fault.

use std::fmt;

use fmha::TwoProducts;

const N: usize = TwoProducts::SIZE;
/// Unrelated matrices of this size have a cosine near 0.01.
const ALIKE: f64 = 0.99;

/// `N` rows of `N`.
#[derive(Debug, Clone, PartialEq)]
pub struct Matrix(pub Vec<f64>);

impl Matrix {
    fn from_fn(element: impl Fn(usize, usize) -> f64) -> Self {
        Self((0..N * N).map(|at| element(at / N, at % N)).collect())
    }

    fn rows(&self) -> &[[f64; N]] {
        self.0.as_chunks().0
    }

    fn transposed(&self) -> Self {
        Self::from_fn(|row, column| self.rows()[column][row])
    }

    fn times(&self, other: &Self) -> Self {
        let other = other.transposed();
        Self::from_fn(|row, column| dot(&self.rows()[row], &other.rows()[column]))
    }

    fn cosine(&self, other: &Self) -> f64 {
        dot(&self.0, &other.0) / (dot(&self.0, &self.0) * dot(&other.0, &other.0)).sqrt()
    }

    fn sorted(&self) -> Vec<f64> {
        let mut elements = self.0.clone();
        elements.sort_by(f64::total_cmp);
        elements
    }

    /// For each row, which row of `other` it is, if all are there.
    fn rows_in(&self, other: &Self) -> Option<Vec<usize>> {
        self.rows().iter().map(|row| other.rows().iter().position(|other| other == row)).collect()
    }

    fn equal_rows(&self, other: &Self) -> usize {
        self.rows().iter().zip(other.rows()).filter(|(a, b)| a == b).count()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[derive(Debug, Clone, PartialEq)]
pub enum Finding {
    Right,
    NotFinite {
        elements: usize,
    },
    Zeros,
    IdenticalRows,
    /// Which row, or column, of the answer each is.
    Moved {
        what: &'static str,
        sources: Vec<usize>,
    },
    Transposed,
    Permuted,
    /// Another product, and what would make it.
    Like {
        product: &'static str,
        cause: &'static str,
    },
    Scaled(f64),
    Unknown {
        cosine: f64,
        rows: usize,
        columns: usize,
    },
}

impl Finding {
    /// `q` and `k` must give exact products.
    pub fn of(q: &Matrix, k: &Matrix, out: &Matrix) -> Self {
        let p = q.times(&k.transposed());
        let answer = p.times(k);
        let (columns, right_columns) = (out.transposed(), answer.transposed());
        let elements = out.0.iter().filter(|value| !value.is_finite()).count();
        let plain = [
            (*out == answer, Self::Right),
            (elements > 0, Self::NotFinite { elements }),
            (out.0.iter().all(|&value| value == 0.0), Self::Zeros),
            (out.rows().iter().all(|row| *row == out.rows()[0]), Self::IdenticalRows),
            (columns == answer, Self::Transposed),
        ];
        if let Some((_, finding)) = plain.into_iter().find(|(holds, _)| *holds) {
            return finding;
        }
        for (what, sources) in [("rows", out.rows_in(&answer)), ("columns", columns.rows_in(&right_columns))] {
            if let Some(sources) = sources {
                return Self::Moved { what, sources };
            }
        }
        if out.sorted() == answer.sorted() {
            return Self::Permuted;
        }
        let others = [
            ("P V^T", p.times(&k.transposed()), "the second product reads V with its dimensions exchanged"),
            ("P^T V", p.transposed().times(k), "the second product reads P with its dimensions exchanged"),
            ("Q K^T alone", p, "the second product did not run, or the output is read from the first"),
            ("V alone", k.clone(), "P is not the first product, or the output is read from V's memory"),
        ];
        if let Some(&(product, _, cause)) = others.iter().find(|(_, other, _)| out.cosine(other).abs() > ALIKE) {
            return Self::Like { product, cause };
        }
        let (cosine, factor) = (out.cosine(&answer), dot(&out.0, &answer.0) / dot(&answer.0, &answer.0));
        if cosine.abs() > 1.0 - 1e-9 && (factor - 1.0).abs() > 1e-3 {
            return Self::Scaled(factor);
        }
        Self::Unknown { cosine, rows: out.equal_rows(&answer), columns: columns.equal_rows(&right_columns) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Right { "right" } else { "WRONG: " })?;
        match self {
            Self::Right => Ok(()),
            Self::NotFinite { elements } => {
                write!(f, "{elements} of {} elements are not finite, or never written", N * N)
            }
            Self::Zeros => write!(f, "all zeros; a load brought nothing, or a product was not awaited"),
            Self::IdenticalRows => write!(f, "identical rows; a row stride or a lane offset is lost"),
            Self::Moved { what, sources } => {
                write!(f, "a permutation of the answer, whose {what} come in the order {sources:?}; suspect a layout")
            }
            Self::Transposed => write!(f, "a permutation of the answer, its transpose; suspect the store"),
            Self::Permuted => write!(f, "a permutation of the answer's elements; suspect a swizzle, or the store"),
            Self::Like { product, cause } => write!(f, "it resembles {product}; {cause}"),
            Self::Scaled(factor) => {
                write!(f, "the answer times {factor:.4}; a product was added more than once, or scaled")
            }
            Self::Unknown { cosine, rows, columns } => write!(
                f,
                "like nothing known, with a cosine of {cosine:.4}; {rows} of {N} rows and {columns} of {N} columns are right"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::inputs;

    #[test]
    fn the_scores_fit_bf16() {
        let [q, k] = inputs();
        assert!(q.times(&k.transposed()).0.iter().all(|&score| fmha::bf16::from_f64(score).to_f64() == score));
    }

    #[test]
    fn each_fabricated_output_is_named() {
        let [q, k] = inputs();
        let sum = |term: &dyn Fn(usize) -> f64| (0..N).map(term).sum::<f64>();
        let p = Matrix::from_fn(|i, j| sum(&|c| q.rows()[i][c] * k.rows()[j][c]));
        let (p, v) = (p.rows(), k.rows());
        let answer = Matrix::from_fn(|i, c| sum(&|j| p[i][j] * v[j][c]));
        let o = answer.rows();
        let outputs = [
            (answer.clone(), "right"),
            (Matrix::from_fn(|i, c| o[i ^ 8][c]), "a permutation of the answer, whose rows come in the order [8, 9,"),
            (
                Matrix::from_fn(|i, c| o[i][c ^ 1]),
                "a permutation of the answer, whose columns come in the order [1, 0,",
            ),
            (Matrix::from_fn(|i, c| o[c][i]), "a permutation of the answer, its transpose"),
            (Matrix::from_fn(|i, c| o[i][c ^ (i % 8 * 8)]), "a permutation of the answer's elements"),
            (Matrix::from_fn(|i, c| sum(&|j| p[i][j] * v[c][j])), "it resembles P V^T"),
            (Matrix::from_fn(|i, c| sum(&|j| p[j][i] * v[j][c])), "it resembles P^T V"),
            (Matrix::from_fn(|i, j| p[i][j]), "it resembles Q K^T alone"),
            (Matrix::from_fn(|j, c| 3.0 * v[j][c]), "it resembles V alone"),
            (Matrix::from_fn(|_, c| o[0][c]), "identical rows"),
            (Matrix::from_fn(|_, _| 0.0), "all zeros"),
            (Matrix::from_fn(|i, c| if i < 64 { o[i][c] } else { f64::NAN }), "8192 of 16384 elements are not finite"),
            (Matrix::from_fn(|i, c| 2.0 * o[i][c]), "the answer times 2.0000"),
            (
                Matrix::from_fn(|i, c| if c < 64 { o[i][c] } else { 0.0 }),
                "0 of 128 rows and 64 of 128 columns are right",
            ),
            (Matrix::from_fn(|i, c| o[i][c] + f64::from(i + c == 0)), "127 of 128 rows"),
        ];
        for (out, words) in outputs {
            let report = Finding::of(&q, &k, &out).to_string();
            assert!(report.contains(words), "`{report}` lacks `{words}`");
            assert_eq!(report.starts_with("WRONG"), words != "right");
        }
    }
}
