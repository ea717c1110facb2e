// Tells which blocks of a pair an arrival goes to. Their ranks differ in the last bit.
namespace tirx_prof {

__forceinline__ __device__ uint32_t cluster_address(uint32_t address) { return address; }

__forceinline__ __device__ uint32_t cluster_address(uint64_t generic) {
  uint64_t address;
  asm("cvta.to.shared::cluster.u64 %0, %1;" : "=l"(address) : "l"(generic));
  return static_cast<uint32_t>(address);
}

__forceinline__ __device__ uint32_t cluster_address(const void* generic) {
  return cluster_address(reinterpret_cast<uint64_t>(generic));
}

// The barrier's number, as a wait has it, and a flag for each block of the pair that `ranks` has.
template <uint32_t AT_OWN, uint32_t AT_PEER, class Barrier>
__forceinline__ __device__ uint32_t pair_arrival(Barrier barrier, uint32_t ranks) {
  uint32_t own;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(own));
  return cluster_address(barrier) / 8 % AT_OWN | (ranks >> own & 1) * AT_OWN |
         (ranks >> (own ^ 1) & 1) * AT_PEER;
}

// The same for an arrival at the one block that its address lies in.
template <uint32_t AT_OWN, uint32_t AT_PEER, class Barrier>
__forceinline__ __device__ uint32_t pair_arrival(Barrier barrier) {
  uint32_t rank;
  asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(rank) : "r"(cluster_address(barrier)));
  return pair_arrival<AT_OWN, AT_PEER>(barrier, 1u << rank);
}

}  // namespace tirx_prof
