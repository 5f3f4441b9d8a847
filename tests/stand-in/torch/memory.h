// The device's memory, the host's pinned memory, and copies that are on their way there.

constexpr size_t CAPACITY = 16ul << 30;

static char* reserve(int access) {
    return (char*)mmap(nullptr, CAPACITY, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// The device's addresses, and the memory behind them. No address is used twice.
static char *const addresses = reserve(PROT_NONE), *const contents = reserve(PROT_READ | PROT_WRITE);
static std::atomic<size_t> handed_out, allocated;
static auto &device_blocks = *new std::map<const void*, size_t>, &pinned_blocks = *new std::map<const void*, size_t>;

static bool is_on_device(const void* address) { return address >= addresses && address < addresses + handed_out; }
static char* behind(const void* address) { return is_on_device(address) ? contents + ((char*)address - addresses) : (char*)address; }

static CUpti_ActivityMemoryKind memory_kind(const void* address) {
    if (is_on_device(address)) return CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    Turn turn(calls);
    const auto after = pinned_blocks.upper_bound(address);
    const bool is_pinned = after != pinned_blocks.begin() && address < (char*)std::prev(after)->first + std::prev(after)->second;
    return is_pinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
}

// A copy to pinned memory. Its target holds NaN until somebody learns that the stream is past it.
struct Download {
    Clock::time_point time;
    void* target;
    std::vector<char> bytes;
};
static auto& downloads = *new std::vector<Download>;

static void start_download(Clock::time_point time, void* target, const void* source, size_t size) {
    Turn turn(calls);
    downloads.push_back({time, target, {behind(source), behind(source) + size}});
    memset(target, 0xff, size);
}

static void deliver(Clock::time_point until) {
    Turn turn(calls);
    const auto arrives = [&](Download& it) { return it.time <= until && memcpy(it.target, it.bytes.data(), it.bytes.size()); };
    downloads.erase(std::remove_if(downloads.begin(), downloads.end(), arrives), downloads.end());
}
