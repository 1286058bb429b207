//! Reverse-mode differentiation of a few operations on f64 matrices.

/// A matrix in a [`Graph`].
#[derive(Clone, Copy)]
pub struct Var {
    id: usize,
    pub rows: usize,
    pub columns: usize,
}

enum Rule {
    Leaf,
    Product(Var, Var),
    Gather(Var, Vec<Option<u32>>),
    Stack(Vec<Var>),
    Add(Var, Var),
    Multiply(Var, Var),
    /// A function of each element, with that function's derivative.
    Map(Var, fn(f64) -> f64),
    LogSoftmax(Var),
}

#[derive(Default)]
pub struct Graph {
    values: Vec<Vec<f64>>,
    rules: Vec<Rule>,
}

/// The derivatives of one number by each matrix.
pub struct Gradients(Vec<Vec<f64>>);

impl Graph {
    pub fn value(&self, x: Var) -> &[f64] {
        &self.values[x.id]
    }

    pub fn leaf(&mut self, rows: usize, columns: usize, values: Vec<f64>) -> Var {
        self.push(rows, columns, values, Rule::Leaf)
    }

    pub fn filled(&mut self, rows: usize, columns: usize, value: f64) -> Var {
        self.leaf(rows, columns, vec![value; rows * columns])
    }

    /// `a · bᵀ`
    pub fn product(&mut self, a: Var, b: Var) -> Var {
        assert_eq!(a.columns, b.columns);
        let mut values = Vec::with_capacity(a.rows * b.rows);
        for left in self.value(a).chunks(a.columns) {
            values.extend(self.value(b).chunks(b.columns).map(|right| dot(left, right)));
        }
        self.push(a.rows, b.rows, values, Rule::Product(a, b))
    }

    /// The matrix whose element at `(row, column)` is that of `x` at `source(row, column)`, or zero.
    pub fn gather(
        &mut self,
        x: Var,
        (rows, columns): (usize, usize),
        source: impl Fn(usize, usize) -> Option<(usize, usize)>,
    ) -> Var {
        let flatten = |(row, column)| {
            assert!(row < x.rows && column < x.columns);
            (row * x.columns + column) as u32
        };
        let sources: Vec<_> = (0..rows * columns).map(|at| source(at / columns, at % columns).map(flatten)).collect();
        let values = sources.iter().map(|source| source.map_or(0.0, |at| self.value(x)[at as usize])).collect();
        self.push(rows, columns, values, Rule::Gather(x, sources))
    }

    pub fn transpose(&mut self, x: Var) -> Var {
        self.gather(x, (x.columns, x.rows), |row, column| Some((column, row)))
    }

    pub fn select_rows(&mut self, x: Var, rows: &[usize]) -> Var {
        self.gather(x, (rows.len(), x.columns), |row, column| Some((rows[row], column)))
    }

    /// The `index`th group of `width` columns.
    pub fn part(&mut self, x: Var, index: usize, width: usize) -> Var {
        self.gather(x, (x.rows, width), |row, column| Some((row, index * width + column)))
    }

    /// The rows of all `parts`, in order.
    pub fn stack(&mut self, parts: Vec<Var>) -> Var {
        let values = parts.iter().flat_map(|&part| self.value(part)).copied().collect();
        self.push(parts.iter().map(|part| part.rows).sum(), parts[0].columns, values, Rule::Stack(parts))
    }

    pub fn add(&mut self, a: Var, b: Var) -> Var {
        self.zip(a, b, |a, b| a + b, Rule::Add(a, b))
    }

    pub fn multiply(&mut self, a: Var, b: Var) -> Var {
        self.zip(a, b, |a, b| a * b, Rule::Multiply(a, b))
    }

    pub fn map(&mut self, x: Var, function: fn(f64) -> f64, derivative: fn(f64) -> f64) -> Var {
        self.push(x.rows, x.columns, self.value(x).iter().copied().map(function).collect(), Rule::Map(x, derivative))
    }

    pub fn log_softmax(&mut self, x: Var) -> Var {
        let mut values = Vec::new();
        for row in self.value(x).chunks(x.columns) {
            let largest = row.iter().copied().fold(f64::MIN, f64::max);
            let total = largest + row.iter().map(|logit| (logit - largest).exp()).sum::<f64>().ln();
            values.extend(row.iter().map(|logit| logit - total));
        }
        self.push(x.rows, x.columns, values, Rule::LogSoftmax(x))
    }

    /// Differentiates `weight` times the sum of `result`'s elements.
    pub fn differentiate(&self, result: Var, weight: f64) -> Gradients {
        let mut gradients: Vec<Vec<f64>> = self.values.iter().map(|values| vec![0.0; values.len()]).collect();
        gradients[result.id].fill(weight);
        for id in (0..=result.id).rev() {
            let (earlier, rest) = gradients.split_at_mut(id);
            self.reverse(id, &rest[0], earlier);
        }
        Gradients(gradients)
    }

    /// Adds to the gradients of a matrix's operands, given its own.
    fn reverse(&self, id: usize, gradient: &[f64], gradients: &mut [Vec<f64>]) {
        let mut add = |x: Var, term: &dyn Fn(usize) -> f64| {
            for (at, sum) in gradients[x.id].iter_mut().enumerate() {
                *sum += term(at);
            }
        };
        match self.rules[id] {
            Rule::Leaf => {}
            Rule::Product(a, b) => {
                let row = |index: usize| index * a.columns..(index + 1) * a.columns;
                for (at, &factor) in gradient.iter().enumerate() {
                    let i = at / b.rows;
                    let j = at % b.rows;
                    add_scaled(&mut gradients[a.id][row(i)], factor, &self.value(b)[row(j)]);
                    add_scaled(&mut gradients[b.id][row(j)], factor, &self.value(a)[row(i)]);
                }
            }
            Rule::Gather(x, ref sources) => {
                for (&source, term) in sources.iter().zip(gradient) {
                    if let Some(at) = source {
                        gradients[x.id][at as usize] += term;
                    }
                }
            }
            Rule::Stack(ref parts) => {
                let mut start = 0;
                for &part in parts {
                    add(part, &|at| gradient[start + at]);
                    start += part.rows * part.columns;
                }
            }
            Rule::Add(a, b) => {
                add(a, &|at| gradient[at]);
                add(b, &|at| gradient[at]);
            }
            Rule::Multiply(a, b) => {
                add(a, &|at| gradient[at] * self.value(b)[at]);
                add(b, &|at| gradient[at] * self.value(a)[at]);
            }
            Rule::Map(x, derivative) => add(x, &|at| gradient[at] * derivative(self.value(x)[at])),
            Rule::LogSoftmax(x) => {
                let totals: Vec<f64> = gradient.chunks(x.columns).map(|row| row.iter().sum()).collect();
                add(x, &|at| gradient[at] - self.values[id][at].exp() * totals[at / x.columns]);
            }
        }
    }

    fn zip(&mut self, a: Var, b: Var, function: fn(f64, f64) -> f64, rule: Rule) -> Var {
        assert_eq!((a.rows, a.columns), (b.rows, b.columns));
        let values = self.value(a).iter().zip(self.value(b)).map(|(&a, &b)| function(a, b)).collect();
        self.push(a.rows, a.columns, values, rule)
    }

    fn push(&mut self, rows: usize, columns: usize, values: Vec<f64>, rule: Rule) -> Var {
        assert_eq!(values.len(), rows * columns);
        self.values.push(values);
        self.rules.push(rule);
        Var { id: self.values.len() - 1, rows, columns }
    }
}

impl Gradients {
    pub fn take(&mut self, x: Var) -> Vec<f64> {
        std::mem::take(&mut self.0[x.id])
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sums: &mut [f64], factor: f64, terms: &[f64]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += factor * term;
    }
}
