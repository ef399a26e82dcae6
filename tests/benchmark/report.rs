//! Summing up figures and printing them.

/// Prints a Markdown table. The cells of `columns` and of each row have ` | ` between them.
pub fn table(title: &str, columns: &str, rows: &[String]) {
    println!("\n### {title}\n\n| {columns} |\n|{}", "---|".repeat(columns.split('|').count()));
    for row in rows {
        println!("| {row} |");
    }
}

/// By nearest rank. It is NaN for no values, which passes no comparison.
pub fn percentile(percent: usize, values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}
