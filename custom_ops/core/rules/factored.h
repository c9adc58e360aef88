// Adam with a factored second moment, which keeps v only for a matrix's rows and columns.
//
//   v[i, j] = row[i] column[j] / mean(column)
//
// Each of those is fed by its mean of g^2, as a block of Adam-mini is.
#pragma once

namespace optext {
namespace {

struct Factored : AdamMini {
  static constexpr Declaration kDeclaration = {
      {"moment1", "moment2"}, {kSigned, kForBlocks}, 2, kRowsAndColumns, m};

  // The root of an element's v is the product of these two.
  OPTEXT_INLINE static double root_of_row(double row) { return root(row); }
  OPTEXT_INLINE static double root_of_column(double column, double mean) {
    return mean == 0 ? 0 : root(column / mean);
  }
};

}  // namespace
}  // namespace optext
