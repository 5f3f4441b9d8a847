# Run by `unshare`, it gives a command a root of its own, with the current folder as /job.
# Arguments: dltop, a Python, and the command.
set -eu
PATH=$PATH:/usr/sbin:/sbin
dltop=$1 python=$2 root=$PWD/../root
shift 2

mkdir -p "$root"
mount -t tmpfs root "$root"
mkdir "$root/job" "$root/proc" "$root/tmp" "$root/var" "$root/scratch" "$root/old"
chmod 1777 "$root/scratch"
mount -t proc proc "$root/proc"
mount --bind . "$root/job"
# No code loads from Docker's `--tmpfs /tmp`, and seen from the host this link leads elsewhere.
mount -t tmpfs -o noexec tmp "$root/tmp"
ln -s /scratch "$root/var/tmp"
for folder in /bin /sbin /lib /lib64 /usr /etc /dev /sys "${dltop%/*}" \
    $("$python" -c 'import sys; print(sys.base_prefix, sys.prefix)'); do
    [ -d "$folder" ] || continue
    mkdir -p "$root$folder"
    mount --rbind "$folder" "$root$folder"
done

pivot_root "$root" "$root/old"
umount -l /old
cd /job
exec env -u DLTOP_DIR -u XDG_CACHE_HOME HOME=/home/nobody "$@"
