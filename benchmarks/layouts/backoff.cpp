// Gloo's socket thread spins while a connection's lock is taken. Where ranks share cores, the holder is
// often the very thread that it has just preempted, and a message is milliseconds late. Preloaded, this
// makes the spinning thread step aside.
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

extern "C" int pthread_mutex_trylock(pthread_mutex_t* mutex) {
  static auto original = reinterpret_cast<int (*)(pthread_mutex_t*)>(dlsym(RTLD_NEXT, "pthread_mutex_trylock"));
  int error = original(mutex);
  if (error) usleep(20);
  return error;
}
