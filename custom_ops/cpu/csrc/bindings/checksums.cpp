// Bindings of the checksums of weights.
#include <algorithm>

#include "bindings/arguments.h"

namespace awq {
namespace {

std::vector<int64_t> checksums(at::TensorList tensors) {
  constexpr int64_t kPiece = 1 << 20;
  Arguments args;
  struct Piece { size_t tensor; const char* bytes; int64_t count; uint64_t sum; };
  std::vector<Piece> pieces;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const char* bytes = static_cast<const char*>(args.dense(tensors[i], tensors[i].sizes(), "a tensor").const_data_ptr());
    for (int64_t at = 0, size = tensors[i].nbytes(); at < size; at += kPiece) pieces.push_back({i, bytes + at, std::min(kPiece, size - at), 0});
  }
  run_tasks(pieces.size(), [&](int64_t at) { pieces[at].sum = checksum(pieces[at].bytes, pieces[at].count); });
  std::vector<int64_t> sums(tensors.size());
  for (const Piece& piece : pieces) sums[piece.tensor] = scramble(sums[piece.tensor] + piece.sum);
  return sums;
}

}  // namespace

AWQ_BINDINGS(library) {
  library.def("checksums", &checksums);
}

}  // namespace awq
