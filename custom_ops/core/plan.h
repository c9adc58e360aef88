// The work of one step: checked addresses, cut into items that threads or CUDA blocks can take.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/declaration.h"
#include "core/request.h"

#ifdef __CUDACC__
#define OPTEXT_SHARED __host__ __device__ __forceinline__
#else
#define OPTEXT_SHARED inline __attribute__((always_inline))
#endif

namespace optext {

// Items have fixed sizes and their sums are combined in a fixed order, so the number of threads
// never changes a result.
constexpr int64_t kChunk = 16384;    // elements in an item
constexpr int64_t kGroup = 32;       // elements that share an int8 scale
constexpr int64_t kPanel = 4096;     // columns in an item of column sums
constexpr int64_t kStrip = 512;      // the fewest of those in a partial sum of a factored row
constexpr int64_t kBlockTile = 256;  // Adam-mini blocks in an item
constexpr int64_t kScalarBytes = 192;

// What a pass has one item for.
enum Domain { kChunks, kLineTiles, kBlockTiles, kTensors, kOnce };

OPTEXT_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
OPTEXT_SHARED int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// All that decides which code a tensor runs. Tensors of one kind share their launches.
struct Kind {
  int32_t rule;
  Dtype grad;
  Weights weights;
  Moments moments;
  bool l2, l1, clips_values, caution;
  bool has_optional[kMostBuffers];  // for each buffer that the rule does not require
  bool adapt;
  bool stacked;
  bool tracks;        // the pass that writes the weights also sums them and their changes
  Dtype direction;    // of a rule that hands it out
  bool stores_early;  // the pass for layer norms stores the state, so the next needs no gradient

  // An optional third buffer, such as AMSGrad's, is one of them.
  OPTEXT_SHARED bool has_rare_option() const {
    return l1 || clips_values || caution || has_optional[2] || stacked || tracks;
  }
  OPTEXT_SHARED void drop_rare_options() {
    l1 = clips_values = caution = has_optional[2] = stacked = tracks = false;
  }
};

// Adam-mini sums each row or column in segments, and adds those up afterwards. For a factored rule
// the lines are the shard's columns, and their length is its rows.
struct LinePlan {
  // The lines as they are summed. A narrow matrix is read as a wider one, with several of its rows
  // side by side, so line i adds to the shard's line i % local_lines.
  int64_t count, length;
  int64_t segments, segment_length;  // of each matrix
  int64_t stacks;                    // the matrices that this shard touches
  int64_t pieces_per_tile;           // row segments in an item
  int64_t blocks;
  int64_t partials, factors, tile_sums;  // byte offsets in the workspace
  int64_t block_sums;                    // index in the sums
};

struct Job {
  void* data[kRoles];  // each buffer is in its declared place
  int64_t size;
  Settings settings;
  LinePlan lines;
  int64_t first_chunk_sum;
  bool aligned;  // for CUDA's wide loads
};

// Jobs stay in the caller's order, which is that of the sums. They take their turns by kind.
struct Turn {
  int64_t tensor;
  int64_t first_item[kTensors];  // items are numbered through all turns
};

// The turns [first, last), all of one kind.
struct Run {
  Kind kind;
  int64_t first, last;
};

// All that a pass needs. Its pointers are valid where the kernels run.
struct Context {
  Run run;
  const Job* jobs;
  const Turn* turns;
  int64_t count, clip_groups;
  char* workspace;
  char* scalars;
  double* chunk_sums;  // two for each chunk
  double* sums;
  double rate;
  const double* device_rate;
  const bool* found_inf;
  const float* loss_scale;
  bool measure, skip_nonfinite;

  OPTEXT_SHARED double& clip_total(int64_t group) const { return sums[kHeaderSize + group]; }
  OPTEXT_SHARED double& sum(TensorSum kind, int64_t tensor) const {
    return sums[kHeaderSize + clip_groups + kind * count + tensor];
  }
  OPTEXT_SHARED bool skipped() const { return sums[kSkipped] != 0; }
  OPTEXT_SHARED double unscale() const { return loss_scale ? 1.0 / *loss_scale : 1.0; }
};

struct Refusal : std::runtime_error {
  Refusal(int64_t index, const std::string& why) : std::runtime_error(why), tensor(index) {}
  int64_t tensor;
};

class Plan {
 public:
  // Throws Refusal unless every tensor is what its settings call for.
  explicit Plan(const Request& request);

  int64_t items(Domain domain, const Run& run) const;
  // The workspace starts with room for a copy of the table: the jobs, and then the turns.
  Context context(const Job* readable_jobs, const Turn* readable_turns) const;

  const Request& request;
  std::vector<Job> jobs;
  std::vector<Turn> turns;  // with one more at the end, for the totals
  std::vector<Run> runs;
  int64_t workspace_bytes = 0;

 private:
  int64_t reserve(int64_t bytes);
  void add(const Update& update);
  void plan_lines(Job& job);
  void plan_rows_and_columns(Job& job);
  void take_turns();

  int64_t chunks_ = 0, sums_size_, scalars_, chunk_sums_;
};

// Of one matrix.
OPTEXT_SHARED int64_t blocks_in_stack(const Settings& s) {
  const int64_t periods = s.lines / (s.heads * s.head_width + s.singles);
  return s.rows + periods * s.heads + (s.pooled ? 1 : periods * s.singles);
}

// A factored rule's tiles of blocks end with each matrix.
OPTEXT_SHARED int64_t tiles_in_stack(const Settings& s) {
  return ceil_div(s.rows + s.lines, kBlockTile);
}

// The one gate between a caller's tensors and the kernels.
void check_request(const Request& request);

}  // namespace optext
